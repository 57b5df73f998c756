# A model plans the work, reads the repository through MCP, then writes and validates the answer.
agent:
  name: Repository analyst
  description: Answers questions about the git repository in the current folder.
  synthesis_guidance: Answer in Markdown, and name the commits that you rely on.

llm_access:
  default:  # --model PROVIDER/NAME overrides this model.
    provider: anthropic
    model: claude-sonnet-5-5

tool_servers:
  git:
    command: mcp-server-git
    args: [--repository, .]
    working_dir: ${PWD:-.}
    permissions:
      allow: [git_log, git_show, git_diff, git_branch, git_status]

task_types:
  - name: read
    description: Find facts in the repository with the git tools. Its repo_path is ".".
    output_format: md

  - name: analyse
    description: Draw conclusions from what was read.
    capability_hint: llm_synthesis
    depends_on: [read]
