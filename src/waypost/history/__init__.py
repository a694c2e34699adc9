"""What a run is: its values, its changes, and the checkpoints that they fold into. No I/O."""
