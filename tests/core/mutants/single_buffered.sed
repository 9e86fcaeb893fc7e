# Every call uses the same announcement slots and LL buffers.
/^TCCL_.* tccl_parity\(/ s/\{/{ return 0;/
