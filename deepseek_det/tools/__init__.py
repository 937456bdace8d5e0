"""The `deepseek-det` command and its subcommands."""
