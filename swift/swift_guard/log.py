import logging

logger = logging.getLogger('swift_guard')

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter('[%(levelname)s:swift-guard] %(message)s'))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False
