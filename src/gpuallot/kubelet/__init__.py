"""The kubelet: its device-plugin API, and the checkpoint that says whom a call is for."""
