"""Waypost with other libraries. Each module needs its extra, and is imported only by those who use it."""

from waypost.definition.agents import AgentLibrary, agent_libraries

agent_libraries += [
    AgentLibrary("pydantic_ai", "AbstractAgent", "waypost.integrations.pydantic_ai"),
    AgentLibrary("agents", "Agent", "waypost.integrations.openai_agents"),
    AgentLibrary("langgraph", "CompiledStateGraph", "waypost.integrations.langchain"),
]
