"""What the Serve classes need of Ray: calls between deployments, routing, status, metrics and logs."""
