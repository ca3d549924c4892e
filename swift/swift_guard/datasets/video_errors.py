"""Find the real cause of a video that fails to load.

qwen-vl-utils reads a video with torchcodec or decord. If neither is installed, or if the read fails, it tries
`torchvision.io.read_video`, which recent releases of torchvision have removed. So a missing decoder and a damaged file
both end in the same AttributeError, and only the errors before it tell them apart.
"""

_DECODER_MODULES = ('decord', 'torchcodec')


def hidden_error(error: Exception) -> Exception | None:
    """Return the decoder's own error if the failed fallback to torchvision hides one, and otherwise None."""
    if not _is_failed_fallback(error):
        return None
    earlier = error.__context__
    while earlier is not None and _is_failed_fallback(earlier):
        earlier = earlier.__context__
    if isinstance(earlier, Exception):
        return earlier
    return None


def lacks_a_decoder(error: Exception) -> bool:
    """Tell whether the error means that a video decoder is missing or does not load."""
    if isinstance(error, ImportError):
        return (error.name or '').partition('.')[0] in _DECODER_MODULES
    # torchcodec raises the second error if it finds no FFmpeg, or if it was built for another torch.
    return _is_failed_fallback(error) or 'Could not load libtorchcodec' in str(error)


def _is_failed_fallback(error: BaseException) -> bool:
    return isinstance(error, AttributeError) and "'torchvision.io' has no attribute 'read_video'" in str(error)
