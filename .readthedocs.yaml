version: 2
build:
  os: ubuntu-24.04
  tools:
    python: "3.13"
  jobs:
    pre_install:
      # The default build of torch brings several gigabytes of CUDA libraries.
      - pip install torch --index-url https://download.pytorch.org/whl/cpu
python:
  install:
    - method: pip
      path: .
      extra_requirements: [docs]
sphinx:
  configuration: docs/conf.py
  fail_on_warning: true
