"""The facade: each public function checks its arguments once, then calls an `Operator`."""
