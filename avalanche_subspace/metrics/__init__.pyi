from .plugins import AverageIncrementalAccuracy as AverageIncrementalAccuracy
from .plugins import MaxForgetting as MaxForgetting
