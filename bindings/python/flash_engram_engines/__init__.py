"""FlashEngram's plug-ins for vLLM and SGLang, which docs/engines.md describes.

An engine imports the entry point of every installed plug-in in each of its processes. So these lie
outside `flash_engram`, and load the library only in a worker that was asked for it.
"""
