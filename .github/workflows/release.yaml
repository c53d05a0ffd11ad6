# Publishes a GitHub release to PyPI, once this workflow is registered there as a trusted publisher.
name: Release

on:
  release:
    types: [published]

permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - run: pipx run build
      - uses: pypa/gh-action-pypi-publish@release/v1
