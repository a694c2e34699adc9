"""The workflows that users build, and the functions that act on their runs."""
