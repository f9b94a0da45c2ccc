"""EOPC (Wen et al., 2023): end each task on a path from the previous model to the new one."""
