"""What the producer and the trainer agree on. Private: users import `ringfeed`."""
