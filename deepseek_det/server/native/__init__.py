"""SGLang's own routes for aborting and tokenizing."""
