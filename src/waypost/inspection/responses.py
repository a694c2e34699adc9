"""A model's response as each agent library has it on record, read into one form: Pydantic AI's list of parts."""

from waypost.history.values import JsonObject, JsonValue


def model_of(record: JsonObject) -> str:
    return str(record.get("response", record).get("model_name") or record.get("model") or "")


def parts_of(record: JsonObject) -> list[JsonObject]:
    match record:
        case {"output": [*items]}:  # The OpenAI Agents SDK
            return [part for item in items for part in _of_item(item)]
        case {"message": {"data": data}}:  # LangChain
            calls = [*data.get("tool_calls", ()), *data.get("invalid_tool_calls", ())]
            return _said(data["content"]) + [_call(each["name"], each["id"] or "", each["args"]) for each in calls]
    return list(record.get("response", record).get("parts", ()))  # One that was streamed is wrapped.


def _of_item(item: JsonObject) -> list[JsonObject]:
    match item:
        case {"type": "function_call", "name": name, "call_id": call_id}:
            return [_call(name, call_id, item.get("arguments"))]
        case {"type": "message", "content": content}:
            return _said(content)
    return _said([item])


def _call(name: str, call_id: str, arguments: JsonValue) -> JsonObject:
    return {"part_kind": "tool-call", "tool_name": name, "tool_call_id": call_id, "args": arguments}


def _said(content: JsonValue) -> list[JsonObject]:
    parts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case str(text) | {"type": "text" | "output_text", "text": text} | {"refusal": text}:
                parts.append({"part_kind": "text", "content": text})
            case {"type": "reasoning" | "thinking"}:
                summary = "\n".join(each.get("text", "") for each in block.get("summary") or ())
                parts.append(
                    {"part_kind": "thinking", "content": block.get("thinking") or block.get("reasoning") or summary}
                )
            case {"type": "tool_use" | "tool_call" | "function_call"}:
                pass  # LangChain lists the calls again.
            case _:
                parts.append({"part_kind": block.get("type", "other"), "content": block})
    return [part for part in parts if part["content"]]
