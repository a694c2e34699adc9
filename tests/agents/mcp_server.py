"""An MCP server on standard input and output, whose tool notes its calls in a file: python mcp_server.py FILE"""

import json
import sys

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


def result_of(method, params):
    if method == "initialize":
        about = {"name": "shop", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{"name": "track", "description": "Where an order is.", "inputSchema": SCHEMA}]}
    if method == "tools/call":
        with open(sys.argv[1], "a") as notes:
            print(params["arguments"]["order"], file=notes)
        return {"content": [{"type": "text", "text": "In Leeds."}]}
    return None


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = result_of(message["method"], message.get("params"))
        outcome = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}), flush=True)
