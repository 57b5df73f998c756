# Generates one report per row of stores.csv (synthetic data). All reports have the same structure.
agent:
  name: Store reporter
  description: Writes a short weekly report for a store's manager.
  execution_mode: static
  synthesis_guidance: At most 150 words. Start with the one thing to act on.

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

task_types:
  - name: sales
    description: Compare sales with the target, in money and in per cent.
  - name: service
    description: Say what the returns and the staff's note suggest about the service.

budget:
  tokens: 20000
