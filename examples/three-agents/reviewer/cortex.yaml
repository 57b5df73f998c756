agent:
  name: Reviewer
  description: Points out what a text gets wrong or leaves unsupported.
  execution_mode: static

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

task_types:
  - name: check
    description: List each doubtful claim, and why.
    capability_hint: llm_synthesis
