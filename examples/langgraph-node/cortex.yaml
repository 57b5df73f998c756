# pip install langgraph
# cortex run --config examples/langgraph-node/cortex.yaml "Should we move our shop to a new town?"
agent:
  name: Debater
  description: Weighs a question from several sides.
  execution_mode: static
llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}
task_types:
  - name: debate
    description: Argue each side, and come to a verdict.
    handler: debate:run
