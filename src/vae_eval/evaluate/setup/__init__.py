"""What the evaluations of one call share: its frozen `Setup`, and the `Cache` of what is costly to compute."""
