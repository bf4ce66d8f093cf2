patch=report=unpatch=None
