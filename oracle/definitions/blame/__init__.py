"""Name the line of traced code that a finding comes from, and try rewrites of it."""
