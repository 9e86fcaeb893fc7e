"""`tccl report`: runs and logs, as Markdown with plots."""
