"""What a workflow is: steps, edges and gates, checked and compiled into a plan. No I/O."""
