"""`gpuhook device-plugin`: it tells the kubelet which GPUs there are, and answers from memory.

A child process makes a `survey`. `offer` turns that into resources and devices, `placement` and
`allocation` answer the kubelet's two questions, and `endpoint` carries it all over gRPC.
"""
