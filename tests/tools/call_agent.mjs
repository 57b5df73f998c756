// Calls an agent with the official MCP client, and prints the tool names, progress messages and result as JSON.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [transportName, target, token] = process.argv.slice(2);
const options = { requestInit: { headers: { Authorization: `Bearer ${token}` } } };
const transportFactories = {
  http: () => new StreamableHTTPClientTransport(new URL(target), options),
  sse: () => new SSEClientTransport(new URL(target), options),
  stdio: () => new StdioClientTransport({ command: target, args: ["publish", "mcp", "--stdio"] }),
};
const client = new Client({ name: "test", version: "0" });
await client.connect(transportFactories[transportName]());
const tools = (await client.listTools()).tools.map((tool) => tool.name);
const progress = [];
const onprogress = (notification) => progress.push(notification.message);
const result = await client.callTool({ name: tools[0], arguments: { request: "Go." } }, undefined, { onprogress });
console.log(JSON.stringify({ tools, progress, result }));
await client.close();
