# The agent that each session of the chaos run hands one task to.
agent: {name: Other, description: Looks one thing up., execution_mode: static, synthesise: false}
task_types: [{name: look, description: Call read., tool_servers: [kit]}]
validation: {enabled: false}
