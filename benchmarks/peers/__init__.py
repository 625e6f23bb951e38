"""The scripts that a user of another package would write."""
