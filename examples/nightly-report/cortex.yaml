# Reports each morning on the previous day's commits. Start `cortex dev` in the git repository.
agent:
  name: Night editor
  description: Tells a team what changed in its repository.
  execution_mode: static

llm_access:
  default: {provider: anthropic, model: claude-sonnet-5-5}

tool_servers:
  git:
    command: mcp-server-git
    working_dir: ${PWD:-.}
    permissions:
      allow: [git_log]

task_types:
  - name: log
    description: Read the newest commits
    tool: git_log
    arguments: {repo_path: ., max_count: 200}
  - name: changes
    description: Group the commits of the day in question by theme. If there were none, say so.
    capability_hint: llm_synthesis
    depends_on: [log]

schedules:
  changes:
    cron: "30 6 * * *"
    timezone: Europe/Berlin
    request: What changed on {yesterday}?
    catch_up: all
    budget: {tokens: 100000}
    metadata: {team: platform}
