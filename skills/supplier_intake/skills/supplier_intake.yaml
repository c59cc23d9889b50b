workflow: supplier_intake
version: 1.0.0
description: |
  File a supplier's certificate. Use when one has arrived, as a PDF or text file.
  Reads its kind and expiry, finds the supplier, and updates their record in suppliers.db.

input:
  type: object
  properties:
    file: {type: string, description: "The certificate, if the job has several files"}

steps:
  - id: read
    skill: certificate.read

  - id: match
    skill: supplier.match
    files: []

  - id: same_company
    if: "!steps.match.data.certain"
    approve: ${{ steps.read.data.file }} names "${{ steps.read.data.holder }}". Is that ${{ steps.match.data.supplier }}?
    timeout_s: 1209600  # Two weeks.

  - id: record
    skill: supplier.record_certificate
    files: []
    params:
      kind: ${{ steps.read.data.kind }}
      expires: ${{ steps.read.data.expires }}
      file: ${{ steps.read.data.file }}

output:
  supplier: ${{ steps.match.data.supplier }}
  kind: ${{ steps.read.data.kind }}
  expires: ${{ steps.read.data.expires }}
  expired: ${{ timestamp(steps.read.data.expires) + duration('24h') < now }}
  updated: ${{ steps.record.data.updated }}
