shared_sources += files(
  'apply.cpp',
  'chunks.cpp',
  'digest_cache.cpp',
  'draft.cpp',
  'index.cpp',
  'lineage.cpp',
  'replica.cpp',
  'summary.cpp',
)
host_sources += files(
  'baseline.cpp',
  'clerk.cpp',
  'courier.cpp',
  'deletion_guard.cpp',
  'engine.cpp',
  'gate.cpp',
  'ledger.cpp',
  'reconcile.cpp',
  'remarks.cpp',
  'transfer.cpp',
  'undo.cpp',
  'undo_log.cpp',
)
