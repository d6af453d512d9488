"""What operators of many families share."""
