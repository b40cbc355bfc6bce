from sliding.forcing import *  # noqa: F403
