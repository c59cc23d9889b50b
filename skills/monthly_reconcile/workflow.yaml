workflow: monthly_reconcile
version: 1.1.0
description: |
  Reconcile a ledger export with a bank export. Use when closing a month.
  Takes both as CSV or xlsx files. Gives the match rate and a workbook of the differences.
  If too few rows match, a person is asked before anything is reported.
tags: [finance, reconciliation]
icon: "📒"

input:
  type: object
  properties:
    ledger: {type: string, description: The ledger's file, default: ledger.csv}
    bank: {type: string, description: The bank's file, default: bank.csv}
    month: {type: string, description: "Keep only this month, such as 2030-01", pattern: "^[0-9]{4}-[0-9]{2}$"}
    key: {type: string, description: The column that both identify a payment by, default: invoice}
    amount: {type: string, description: The column that must agree, default: amount}
    min_rate: {type: number, description: Below this a person is asked, minimum: 0, maximum: 1, default: 0.8}
    # Both bills.fetch steps inherit these. Each takes one value, or an object with a value for each file name.
    encoding: {type: [string, object], description: The text encoding of CSV files, default: utf-8}
    date_column: {type: [string, object], description: "The column that month applies to, if several hold dates"}
    day_first: {type: [boolean, object], description: "Whether 03/04 is in April, if the cells leave it open"}
    decimal: {type: [string, object], description: "The decimal mark, if the cells leave it open"}
    header_row: {type: [integer, object], description: The header's number among the rows that are not empty}
    sheet: {type: [string, object], description: Which sheet of an xlsx file to read}
    negative_side: {type: [string, object], description: "Whether amounts marked as debit or as credit are negative"}
    keep_lines: {type: object, description: "Lines that are data, by file name", default: {}}
    skip_lines: {type: object, description: "Lines that are not data, by file name", default: {}}

steps:
  - id: load
    parallel:
      - id: ledger
        steps:
          - id: read_ledger
            skill: bills.fetch
            params:
              file: ${{ input.ledger }}
              period: &month "${{ has(input.month) ? input.month : null }}"
              keep_lines: &keep_lines "${{ input.keep_lines }}"
              skip_lines: &skip_lines "${{ input.skip_lines }}"
          - id: clean_ledger
            skill: data.clean
            # No drop_duplicates: a payment that went out twice is what we are looking for.
            params: &cleaning {rules: [trim, {op: uppercase, columns: ["${{ input.key }}"]}]}
      - id: bank
        steps:
          - id: read_bank
            skill: bills.fetch
            params: {file: "${{ input.bank }}", period: *month, keep_lines: *keep_lines, skip_lines: *skip_lines}
          - id: clean_bank
            skill: data.clean
            params: *cleaning

  - id: match
    skill: match.two_sources
    params:
      left_file: ${{ steps.ledger.data.file }}
      right_file: ${{ steps.bank.data.file }}
      labels: [ledger, bank]
      keys: ["${{ input.key }}"]
      compare: ["${{ input.amount }}"]
      decimal: "."
      keep_lines: all  # bills.fetch has already excluded totals and notes.
      left_currencies: "${{ has(steps.ledger.data.currencies) ? steps.ledger.data.currencies : {} }}"
      right_currencies: "${{ has(steps.bank.data.currencies) ? steps.bank.data.currencies : {} }}"
      warnings: >-
        ${{ (has(steps.ledger.data.warnings) ? steps.ledger.data.warnings : [])
        + (has(steps.bank.data.warnings) ? steps.bank.data.warnings : []) }}

  - id: review
    if: steps.match.data.rate < input.min_rate
    approve: Only ${{ int(steps.match.data.rate * 100) }}% matched. ${{ steps.match.data.summary }} Report it anyway?

  - id: report
    skill: report.generate
    params: {title: Differences between ledger and bank, formats: [xlsx]}

  - id: notify
    skill: message.send
    files: []
    on_failure: {continue: [NO_URL]}  # Until the operator sets a webhook.

output:
  rate: ${{ steps.match.data.rate }}
  summary: ${{ steps.match.data.summary }}
  warnings: "${{ has(steps.match.data.warnings) ? steps.match.data.warnings : [] }}"
  notified: ${{ steps.notify.status == 'success' }}
