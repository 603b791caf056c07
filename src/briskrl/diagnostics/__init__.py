"""What `briskrl bench` and `briskrl check` find out about an environment."""
