"""What happens inside a step: its context, and the calls and waits that it records and replays."""
