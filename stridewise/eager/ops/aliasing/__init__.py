"""Views, and other operators that touch nothing but a tensor's metadata."""
