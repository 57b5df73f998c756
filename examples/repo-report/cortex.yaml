# A static graph that needs no model. The request is the path of a git repository.
agent:
  name: Repository report
  description: Reports on a git repository's history.
  execution_mode: static

tool_servers:
  git:
    command: mcp-server-git
    working_dir: ${PWD:-.}
    permissions:
      allow: [git_log, git_branch]

task_types:
  - name: log
    description: Read the newest commits
    tool: git_log
    arguments: {repo_path: "{{ request }}", max_count: 5000}

  - name: branches
    description: List the branches
    tool: git_branch
    arguments: {repo_path: "{{ request }}", branch_type: local}

  - name: commits
    description: Turn the log into records
    handler: repo_figures:commits
    depends_on: [log]
    output_schema:
      type: array
      minItems: 1
      items: {required: [author, date, subject]}

  - name: authors
    description: Count commits by author
    handler: repo_figures:authors
    depends_on: [commits]

  - name: activity
    description: Count commits by weekday
    handler: repo_figures:activity
    depends_on: [commits]

  - name: report
    description: Write the report
    handler: repo_figures:report
    output_format: md
    depends_on: [commits, authors, activity, branches]
