"""What whole racks cost the API server, measured with stand-ins for their supervisors."""
