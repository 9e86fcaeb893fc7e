"""`tccl bench`: collectives over sizes, types, ranks and CTA budgets."""
