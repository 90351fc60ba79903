"""What to serve and how: from flags, `RINGFEED_*` variables and a TOML file."""
