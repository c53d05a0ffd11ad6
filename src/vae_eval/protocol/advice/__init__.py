"""What a verdict tells its reader: the uses, the first sentence, and what to do next."""
