"""Classification and clustering against labels."""
