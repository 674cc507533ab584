"""`make bench`: what gpuhook adds to a container's start. See docs/performance.md."""
