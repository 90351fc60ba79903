"""The producer: scheduler, event loop, workers and command line. Private: users import `ringfeed`."""
