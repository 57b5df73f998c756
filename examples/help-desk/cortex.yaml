# Routes each request to the matching agent. The agents share their memory of each customer.
#   cortex run --user ana "Order 1002 came scratched. Can I return it? Write to me in Portuguese."
#   cortex run --user ana "My gears skip."
#   cortex memory list --user ana
agent:
  name: Help desk
  description: The help desk of a bicycle shop.

agents: agents

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

memory:
  enabled: true
