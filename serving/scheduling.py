"""Starting Triton so that its batcher does not oversleep.

An instance wakes the batcher just before it marks itself free. If the batcher takes its core then,
it finds no free instance and sleeps for 500 ms, or until the next request. Under Linux's batch
policy, a thread that wakes does not take another's core.
"""

# Goes before Triton's command. Where a sandbox refuses the policy, Triton starts all the same.
UNDER_BATCH_POLICY = ("/bin/sh", "-c", 'chrt -b -p 0 $$; exec "$@"', "sh")
