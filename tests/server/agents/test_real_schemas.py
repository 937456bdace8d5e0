"""The schemas that zod and real MCP servers write are enforced with every parser."""

import json
import subprocess

import pytest

from tests.chat.conftest import route  # noqa: F401
from tests.chat.test_schemas import PARSERS, check_enforced

from .conftest import MCP_SERVERS

pytestmark = pytest.mark.slow

ZOD = """
const { z } = require("zod");
const node = z.object({ name: z.string(), get children() { return z.array(node).max(1); } });
const point = z.tuple([z.number(), z.int()]);
const shape = z.discriminatedUnion("kind", [
  z.object({ kind: z.literal("dot"), at: point }),
  z.object({ kind: z.literal("line"), from: point, to: point }),
]);
const fields = z.object({
  labels: z.record(z.string(), z.string()), tree: node, shape, id: z.uuid(), link: z.url(),
  data: z.base64(), note: z.string().min(1).nullable().describe("A note").default("none"),
  level: z.enum(["low", "high"]).optional(), any: z.unknown(), fixed: z.string().readonly(),
});
const options = [{}, { target: "draft-7" }, { reused: "ref" }, { io: "input" }];
console.log(JSON.stringify([node, ...options].map(
  (item, index) => index ? z.toJSONSchema(fields, item) : z.toJSONSchema(item))));
"""
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def listed_schemas(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mcp:
        for number, (method, params) in enumerate([("initialize", HELLO), ("tools/list", {})]):
            call = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            print(json.dumps(call), file=mcp.stdin, flush=True)
            reply = next(item for item in map(json.loads, mcp.stdout) if item.get("id") == number)
        mcp.kill()
    return [tool["inputSchema"] for tool in reply["result"]["tools"]]


@pytest.fixture(scope="module")
def schemas(programs, tmp_path_factory):
    found = json.loads(subprocess.check_output(["node", "-e", ZOD], cwd=programs.parent.parent))
    for name in MCP_SERVERS:
        folders = [tmp_path_factory.mktemp("files")] if name == "filesystem" else []
        found += listed_schemas([programs / f"mcp-server-{name}", *folders])
    assert len(found) > 30
    return found


@pytest.mark.parametrize("parser", PARSERS)
def test_each_is_enforced(route, schemas, parser):  # noqa: F811
    for schema in schemas:
        check_enforced(route, parser, schema)
