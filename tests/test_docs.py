from vae_eval._docs import doc_params


def test_shared_parts_line_up_with_the_docstring():
    @doc_params(k="k\n    Number of neighbours.\n", rng="\n    rng\n        Seed.\n    ")
    def metric():
        """Summary.

        Parameters
        ----------
        {k}
        {rng}
        {{braces}}
        """

    expected = "Summary.\n\nParameters\n----------\nk\n    Number of neighbours.\nrng\n    Seed.\n{braces}"
    assert metric.__doc__ == expected
