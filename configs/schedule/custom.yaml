defaults:
  - by_family@_here_: ${family}_custom
