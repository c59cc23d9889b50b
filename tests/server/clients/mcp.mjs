// Lists and calls tools with the official TypeScript client. argv: the URL, or a command and its arguments.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [where, ...args] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.SKILLQ_TOKEN}` };
const client = new Client({ name: "test", version: "1" });
await client.connect(
  where.startsWith("http")
    ? new StreamableHTTPClientTransport(new URL(where), { requestInit: { headers } })
    : new StdioClientTransport({ command: where, args, env: process.env }),
);
const { tools } = await client.listTools();
const result = await client.callTool({ name: "run_skill", arguments: { name: "add", input: { a: 41 } } });
console.log(JSON.stringify([tools.length, result.structuredContent.data]));
await client.close();
