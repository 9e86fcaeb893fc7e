# LL buffers keep their words until the tags come round.
/^TCCL_.* tccl_clear_idle_ll_buffers\(/,/^\}/ s/\) \{$/& return;/
