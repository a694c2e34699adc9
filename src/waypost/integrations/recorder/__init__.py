"""What the integrations of agent libraries share. A library's own package only translates.

records.py    one run of an agent as records of its step, and which of them a retry keeps
dialogue.py   the same with turns counted and spans made, for a library that does neither
approvals.py  a tool call as a question
files.py      attachments in prompts and stored messages
summaries.py  what a request told the model, for the inspector
steps.py      an agent as a whole step
stopped.py    what is left of a turn that failed or was cancelled
"""
